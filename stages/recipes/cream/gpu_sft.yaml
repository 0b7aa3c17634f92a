# NOT RUN with Baton: no GPU has been available. The settings are those of
# Raibows/CREAM for Llama 3 8B.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/sft-gpu
model: meta-llama/Meta-Llama-3-8B-Instruct
data: {train: conversations.jsonl, eval_share: 0.05}  # *
train:
  algorithm: sft
  learning_rate: 5.0e-6
  epochs: 5
  batch_size: 32  # *
  weight_decay: 0.01
  schedule: cosine
  warmup_steps: 50  # * about a tenth of the steps for 3,400 rows
  processes: 8
  zero_stage: 2
