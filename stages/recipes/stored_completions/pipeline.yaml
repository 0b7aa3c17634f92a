# DPO on stored completions: each round scores and pairs its slice, and nothing is generated.
run_dir: runs/stored_completions
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 3

data:
  train: examples/review_completions.jsonl
  eval_share: 0.2      # of the prompts, held out
  chat_template: none  # the samples are plain text; use `auto` for questions and conversations

score:
  scorers:
    - kind: reward_model
      name: sentiment
      model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE

train:
  algorithm: dpo
  beta: 0.1
  reference: previous  # moves on with each round; `initial` keeps it fixed
  learning_rate: 2.0e-5
  batch_size: 16
