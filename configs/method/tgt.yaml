# Teacher-guided training (Yang et al., arXiv 2603.11269): ce_resnet, plus a loss that keeps what DINOv2 sees.
method: tgt
model:
  class_path: dfc.models.TeacherGuidedModule
  init_args:
    teacher_weight: 1.0
    teacher: facebook/dinov2-small
    teacher_weights: null
    teacher_image_size: 224
    normalise_features: true
    backbone: resnet50.tv_in1k
    weights: null
    pretrained: true
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    nesterov: true
    weight_decay: 5.0e-4
    schedule: cosine
    final_lr: 1.0e-6
    warmup_epochs: 0
    freeze_batch_norm: false
    average_from_step: null
data:
  init_args:
    image_size: 64
    batch_size: 256
    augmentation: flip_crop
trainer:
  max_epochs: 300
  max_steps: -1
