# NOT RUN with Baton: no GPU has been available. The settings are those of
# the reward model in mansicer/Q-Adapter.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/reward_model-gpu
model: meta-llama/Llama-3.1-8B-Instruct
data: {train: pairs.jsonl, eval_share: 0.05}  # *
train:
  algorithm: reward_model
  learning_rate: 3.0e-4  # high for full weights; open-instruct uses 2e-5, and async_rlhf 1e-5
  batch_size: 512
  epochs: 3
  warmup_steps: 50
  max_length: 512
  processes: 8   # *
  zero_stage: 3  # *
