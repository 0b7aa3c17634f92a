# CREAM: the policy ranks its own samples, and a ranking counts as far as the last round agrees with it.
# It starts from the result of sft.yaml, so run that first.
run_dir: runs/cream
model: ./runs/sft
iterations: 3

data:
  train: examples/openings.jsonl
  eval: examples/openings_eval.jsonl
  prompts_per_iteration: 32  # a fresh slice each round
  chat_template: none

generate:
  samples_per_prompt: 5
  max_new_tokens: 24
  temperature: 0.8
  top_p: 0.95

score:
  scorers:
    - kind: implicit
      reference: HuggingFaceTB/SmolLM2-135M-Instruct  # for ranking: the model from before the SFT
    - kind: reward_model
      name: sentiment
      model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE
      eval_only: true  # measures the result, and is never trained on

build:
  consistency: kendall  # also spearman, toporder

train:
  algorithm: dpo
  consistency_method: consistency_avg  # `original` is plain self-rewarding; also consistency_dyn
  reference: previous                  # for the loss: the policy that the round starts from
  beta: 0.1
  learning_rate: 2.0e-5
  batch_size: 8

evaluate:
  samples_per_prompt: 2
  every: 3
