# NOT RUN with Baton: no GPU has been available. The settings are those of
# the DPO paper (arXiv 2305.18290), but with AdamW for RMSprop.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/stored_completions-gpu
model: ./sft-model
iterations: 3  # *
data: {train: completions.jsonl, eval_share: 0.05}  # *
score:
  scorers: [{kind: reward_model, model: ./reward-model}]
train:
  algorithm: dpo
  beta: 0.1
  learning_rate: 1.0e-6
  batch_size: 64
  warmup_steps: 150
  processes: 4   # *
  zero_stage: 3  # *
