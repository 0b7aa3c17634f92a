# Sample solutions, label their steps by continuing them, and train a process reward model. Run this first.
run_dir: runs/prm
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: examples/sums.jsonl
  eval_share: 0.2
  prompts_per_iteration: 64
  chat_template: none

generate:
  samples_per_prompt: 3
  max_new_tokens: 24
  temperature: 1.0
  stop: ["\n\n", "Q:"]

score:
  scorers:
    - kind: math  # compares the final answer with the column `answer`

build:
  step_labels:
    continuations: 3  # from each prefix; a step is good if any of them ends right
    separator: "\n"

train:
  algorithm: prm
  after_error: keep
  learning_rate: 1.0e-4
  batch_size: 4
