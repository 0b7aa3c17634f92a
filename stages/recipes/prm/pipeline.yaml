# A process reward model from labelled steps. In the generated samples, a bad step counts the wrong thing.
# Another config scores with it as {kind: prm, model: ./runs/prm}
run_dir: runs/prm
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a decoder; or an encoder such as BERT, RoBERTa or DeBERTa

data:
  train: examples/counting_steps.jsonl  # also PRM800K, Math-Shepherd, VersaPRM, ProcessBench, BIG-Bench Mistake
  eval_share: 0.2                       # of the problems, held out

train:
  algorithm: prm
  after_error: cut  # steps after a solution's first error are not trained on
  learning_rate: 1.0e-4
  warmup_steps: 5
  batch_size: 8
