"""The network of teacher-guided training (arXiv 2603.11269)."""

from torch import Tensor, nn
from torch.nn import functional

from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, Encoding


class StudentNetwork(BackboneClassifier):
    """A linear classifier with a second head, whose guess at the teacher's features is the variant `student`.

    If `normalised`, that head has a LayerNorm, and both its input and its guess have unit length. Older checkpoints
    and guards do not name the option.
    """

    variant_names = ("student",)

    def __init__(self, backbone: Backbone, classes: int, teacher_width: int, normalised: bool = False) -> None:
        super().__init__(backbone, classes=classes, teacher_width=teacher_width, normalised=normalised)
        width = backbone.width
        self.head = nn.Linear(width, classes)
        self.normalised = normalised
        norm = [nn.LayerNorm(width)] if normalised else []
        self.teacher_head = nn.Sequential(nn.Linear(width, width), *norm, nn.ReLU(), nn.Linear(width, teacher_width))

    def forward(self, images: Tensor) -> Encoding:
        features = self.backbone(images)
        if self.normalised:
            guess = functional.normalize(self.teacher_head(functional.normalize(features)).float())
        else:
            guess = self.teacher_head(features)
        return Encoding(features, self.head(features), {"student": guess})
