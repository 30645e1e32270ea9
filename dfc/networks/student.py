"""The network of teacher-guided training (arXiv 2603.11269)."""

from torch import Tensor, nn

from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, Encoding


class StudentNetwork(BackboneClassifier):
    """A linear classifier with a second head, whose guess at the teacher's features is the variant `student`."""

    variant_names = ("student",)

    def __init__(self, backbone: Backbone, classes: int, teacher_width: int) -> None:
        super().__init__(backbone, classes=classes, teacher_width=teacher_width)
        width = backbone.width
        self.head = nn.Linear(width, classes)
        self.teacher_head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, teacher_width))

    def forward(self, images: Tensor) -> Encoding:
        features = self.backbone(images)
        return Encoding(features, self.head(features), {"student": self.teacher_head(features)})
