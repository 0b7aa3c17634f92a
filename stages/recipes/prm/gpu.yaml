# NOT RUN with Baton: no GPU has been available. The settings are those of
# the first stage of UW-Madison-Lee-Lab/VersaPRM.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/prm-gpu
model: meta-llama/Llama-3.1-8B-Instruct
data: {train: prm800k_train.jsonl, eval_share: 0.02}  # *
train:
  algorithm: prm
  learning_rate: 1.25e-6
  batch_size: 128  # * 32 solutions on each of 4 devices
  max_length: 650
  weight_decay: 0.01
  schedule: cosine
  warmup_steps: 70  # * about a tenth of the steps
  processes: 4      # *
  zero_stage: 3     # *
