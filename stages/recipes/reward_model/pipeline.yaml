# A Bradley-Terry reward model. Another config scores with it as
#   {kind: reward_model, model: ./runs/reward_model}
run_dir: runs/reward_model
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 1

data:
  train: examples/review_pairs.jsonl
  eval_share: 0.2      # of the prompts, held out
  chat_template: none  # the samples are plain text; use `auto` for questions and conversations

train:
  algorithm: reward_model
  learning_rate: 5.0e-5
  batch_size: 16
