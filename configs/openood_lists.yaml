# OpenOOD's own images of the out-of-domain sets, whole. Unpack its lists and its images_classic below data/ first.
ood:
  sets: [chest]
  max_images: null
  tuning_set: tin_tuning
  folders:
    cifar10: data/benchmark_imglist/cifar100/test_cifar10.txt
    cifar100: data/benchmark_imglist/cifar10/test_cifar100.txt
    mnist: data/benchmark_imglist/cifar10/test_mnist.txt
    places365: data/benchmark_imglist/cifar10/test_places365.txt
    svhn: data/benchmark_imglist/cifar10/test_svhn.txt
    texture: data/benchmark_imglist/cifar10/test_texture.txt
    tin: data/benchmark_imglist/cifar10/test_tin.txt
    tin_tuning: data/benchmark_imglist/cifar10/val_tin.txt
