# A round of DPO whose only reward is the process reward model that prm.yaml makes, so run that first.
# A PRM this small is weak, and the policy games it: watch the math scorer, which is not trained on.
run_dir: runs/dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 1  # other problems than the PRM's own come first

data:
  train: examples/sums.jsonl
  eval_share: 0.2
  prompts_per_iteration: 48
  chat_template: none

generate:
  samples_per_prompt: 4
  max_new_tokens: 24
  temperature: 1.0
  stop: ["\n\n", "Q:"]

score:
  scorers:
    - {kind: prm, model: ./runs/prm, reduce: min}  # also last, mean, product; a change rescores nothing
    - {kind: math, eval_only: true}                # shows whether the answers really get better

train:
  algorithm: dpo
  learning_rate: 5.0e-5
  batch_size: 8

evaluate:
  samples_per_prompt: 4
