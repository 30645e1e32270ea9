# Supervised contrastive ResNet-50 (the paper's F.4), from scratch (its section 4.3): 10 warm-up epochs, then 500.
method: supcon
model:
  class_path: dfc.models.SupConModule
recipe:  # the defaults, for whatever your own configs and flags leave open
  model:
    pretrained: false
    optimizer: sgd
    lr: 0.5
    momentum: 0.9
    nesterov: false
    weight_decay: 5.0e-4
    schedule: cosine
    final_lr: 1.0e-4
    warmup_epochs: 10
    freeze_batch_norm: false
    average_from_step: null
  data:
    image_size: 64
    batch_size: 256
    augmentation: supcon
  trainer:
    max_epochs: 510
    max_steps: -1
quick_recipe:  # pretrained, since a few epochs teach a random network too little
  model: {backbone: resnet18.a1_in1k, optimizer: adamw, lr: 1.0e-3, warmup_epochs: 1, pretrained: true}
  data: {image_size: 64, batch_size: 64}
  trainer: {max_epochs: 6, max_steps: -1}
