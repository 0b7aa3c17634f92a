# DPO on a fixed file of pairs. Each round takes the next slice of it.
run_dir: runs/offline_dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 3

data:
  train: examples/review_pairs.jsonl
  eval_share: 0.2      # of the prompts, held out
  chat_template: none  # the samples are plain text; use `auto` for questions and conversations

train:
  algorithm: dpo
  beta: 0.1
  reference: previous  # moves on with each round; `initial` keeps it fixed
  learning_rate: 2.0e-5
  batch_size: 16
