# Best-of-4 and votes on stored GSM8K solutions. docs/results.md has the commands that make its inputs.
run_dir: ../runs/selection
model: HuggingFaceTB/SmolLM2-135M-Instruct  # only its tokenizer is used
data:
  train: ../runs/data/selection.jsonl  # nothing is trained, so one row of it is enough
  prompts_per_iteration: 1
  eval: ../runs/data/selection.jsonl
score:
  scorers:
    - {kind: math}
    - {kind: prm, model: ../runs/decoder, separator: "\n", eval_only: true}
    - {kind: prm, model: ../runs/encoder, separator: "\n", eval_only: true}
