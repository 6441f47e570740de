# The defaults suit a laptop. docs/settings.md explains them, or names the page that does.
defaults:
  - _self_
  - model: resnet18 # the mode, the dataset, the space or the baseline may replace this default
  - partition: lda
  - search: dense
  - privacy: none
  - server: fedavg
  - executor: auto
  - logger: wandb
  - mode: global
  - dataset: digits
  - space: darts
  - baseline_model: null # like model, but only for the baselines: a search keeps its supernet
  - baseline: fednas
  - optional recipe: ${dataset}/${mode} # defaults for this dataset and mode, such as the paper's
  - experiment: null
  - optional recipe/by_space: ${experiment}/${space} # further defaults of a preset in one search space
  - optional recipe/by_mode: ${experiment}/${mode}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
val_share: 0.1 # of each client's images, unless the data comes with its own splits
test_share: 0.2
official_test: false # true divides the dataset's own test set among personalized clients
rounds: 5
local_epochs: 1
clients_per_round: null # null is all of them
client_dropout: 0.0 # the probability that a sampled client does not answer
unseen_clients: 0.0 # a share of the clients, or a list of names: they never train, and get a separate score
patience: null # end a phase after this many validations without a better score
max_seconds: null # end a phase after the round that passes this time
batch_size: 32
optimizer: sgd # or adamw
lr: 0.05
alpha_lr: 0.01 # of the architecture parameters α; in a short run, the paper's 3e-4 hardly moves them
schedule: constant # or cosine (over local epochs), or cosine_rounds
min_lr: 0.001 # where a cosine schedule ends
momentum: 0.9
weight_decay: 3.0e-4
clip: 5.0 # the largest norm of a gradient, or null
proximal: 0.0 # FedProx's μ
keep_local: [] # tensors that stay with each client: norms (FedBN), head (FedPer), alpha, or name patterns
callbacks: null # Lightning callbacks, each with its _target_ and arguments
class_weights: false # true weighs each class in the loss by its rarity on the client
adapt_epochs: 1 # of fine-tuning on a client's images, before its own model is scored
adapt_lr: null # the rate of that fine-tuning; null is lr
refresh_norms: true # measure batch norm's statistics again for each client's own model
keep_better: false # true gives a client the global model if fine-tuning lowers its validation score
pretrained: false # true, or a safetensors file
freeze_backbone: false # true trains only the last linear layer, the head
tuning: full # or head, or lora: which weights of a pretrained network train; auto for space=backbones
closed_form_head: false # true starts from a head that is fitted by ridge regression
eval_every: 1 # rounds between scores
select: accuracy # the validation score that picks the reported round; or balanced_accuracy, or last
genotype: null # an architecture to train: a run's folder, a genotype.json, FedNAS_V1 or DARTS_V2
secure_aggregation: false # true under `fednas serve`: the coordinator reads only totals over sites

model:
  channels: 8
  cells: 3

search:
  candidates:
    [none, max_pool_3x3, avg_pool_3x3, skip_connect, sep_conv_3x3, sep_conv_5x5, dil_conv_3x3, dil_conv_5x5]
  alpha_weight_decay: 1.0e-3
  train_weight: 1.0 # MiLeNAS's λ; 0 is first-order DARTS
  halves: true # false trains both w and α on all of a client's training images
  simultaneous: false # w and α share the pass over the w-batch: two passes a step, not three
  warmup_rounds: 0 # first rounds, which train the weights w and not α
  max_identities: null # the most skip connections in each cell of the found architecture
  max_parameters: null # a budget for the found network; give this or max_macs
  max_macs: null # multiply-accumulates for one image
  cost_weight: 1.0 # the weight of α's penalty while its network is over that budget
  budgets: null # clients' limits, as shares [1,0.35], or amounts by client: {phone:[5ms,8MB],clinic:50MMAC}
  pick: best # or a control that replaces the search's choice: imagenet, random, largest, uniform or shallow

retrain: # the training of the network that a search has found
  rounds: 20
  local_epochs: 1
  lr: 0.05
  channels: ${model.channels}
  cells: ${model.cells}
  drop_path: 0.0
  ramp_drop_path: false
  auxiliary: false
  share_weights: true # in mode=transfer; false trains each client alone

device: auto
precision: float32 # or bfloat16: mixed precision
compile: false
threads: 1
out: null # runs/<dataset>-<mode>-<baseline>-<checksum of the settings>
label: null # the name of this run's row in reports
overwrite: false
dry_run: false
report: true # report.html and its figures, when the run ends

hydra:
  sweep: # FedNAS makes a sweep's folders itself: `out`, and inside it one for each job
    dir: .
    subdir: .
  output_subdir: null
  job:
    chdir: false
