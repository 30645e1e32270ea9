"""The methods of docs/methods.md, and the mistakes that are easily made in writing one."""

from torch import nn
from torch.nn import functional

from dfc.models import BackboneClassifier, ClassifierModule, CrossEntropyModule, Encoding


class LogitNorm(ClassifierModule):
    def __init__(self, temperature: float = 0.04, **kwargs):
        super().__init__(**kwargs)

    def losses(self, batch):
        logits = functional.normalize(self.network(batch.images).logits) / self.hparams.temperature
        return {"loss": functional.cross_entropy(logits, batch.labels)}


class CosineNetwork(BackboneClassifier):
    def __init__(self, backbone, classes):
        super().__init__(backbone)
        self.head = nn.Linear(backbone.width, classes, bias=False)

    def forward(self, images):
        features = self.backbone(images)
        return Encoding(features, 16 * functional.normalize(features) @ functional.normalize(self.head.weight).T)


class Cosine(ClassifierModule):
    def build_network(self, backbone, task):
        return CosineNetwork(backbone, len(task.classes))


class Doubling(nn.Linear):
    def forward(self, features):
        return 2 * super().forward(features)


class SwappedHead(CrossEntropyModule):
    """Its network is of dfc's own class, and has the same tensors."""

    def build_network(self, backbone, task):
        network = super().build_network(backbone, task)
        network.head = Doubling(backbone.width, len(task.classes))
        return network


class SwappedTooLate(ClassifierModule):
    def on_fit_start(self):
        self.network.head = Doubling(self.network.backbone.width, len(self.classes))


class TwoSpacesNetwork(BackboneClassifier):
    def __init__(self, backbone, classes):
        super().__init__(backbone)
        self.neck, self.head = nn.Linear(backbone.width, 12), nn.Linear(12, classes)

    def forward(self, images):
        pooled = self.backbone(images)
        return Encoding(self.neck(pooled), self.head(self.neck(pooled)), {"pooled": pooled})


class TwoSpaces(ClassifierModule):
    def build_network(self, backbone, task):
        return TwoSpacesNetwork(backbone, len(task.classes))


class BareNetwork(ClassifierModule):
    def build_network(self, backbone, task):
        return nn.Sequential(backbone, nn.Linear(backbone.width, len(task.classes)))


class BareLogits(ClassifierModule):
    def build_network(self, backbone, task):
        network = super().build_network(backbone, task)
        network.forward = lambda images: network.head(backbone(images))
        return network


class BareLoss(ClassifierModule):
    def losses(self, batch):
        return super().losses(batch)["loss"]
