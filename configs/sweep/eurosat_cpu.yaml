# All of EuroSAT, with the frozen network at the paper's 224 px, on a CPU: 5 runs. The classifier is small and trains
# for 100 steps, so only `pt_knn` and `layered`, which do not read it, compare with the paper's figures.
datasets: [eurosat]
methods: [ce_resnet]
seeds: [0, 1, 2, 3, 4]
flags:
  - --model.backbone=resnet18.a1_in1k
  - --model.optimizer=adamw
  - --model.lr=0.001
  - --data.batch_size=64
  - --trainer.max_epochs=-1
  - --trainer.max_steps=100
  - --ood.every_n_epochs=0
  - --ood.detectors=[pt_knn, knn, df_knn, layered]
  - --ood.sets=[chest, cifar10, cifar100, mnist, texture, tin]
  - --ood.max_images=300
