# Supervised fine-tuning. Rows can be `messages`, `prompt` and `completion`, or as here a pair's `chosen`.
run_dir: runs/sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 1

data:
  train: examples/review_pairs.jsonl
  eval_share: 0.2      # of the prompts, held out
  chat_template: none  # the samples are plain text; use `auto` for questions and conversations

train:
  algorithm: sft
  learning_rate: 1.0e-4
  batch_size: 16
