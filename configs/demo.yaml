# The whole pipeline with no dataset download: a Fashion-MNIST sample against scikit-learn's images.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
quick: true
data:
  class_path: dfc.datamodules.DemoDataModule
  init_args:
    max_images: 1600
ood:
  sets: [sklearn_china, sklearn_digits]
  tuning_set: sklearn_flower
  every_n_epochs: 3
