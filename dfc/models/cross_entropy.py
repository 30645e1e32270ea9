from torch import Tensor
from torch.nn import functional

from dfc.data.batch import Batch
from dfc.models.base import ClassifierModule, Task
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import LinearClassifier


class CrossEntropyModule(ClassifierModule):
    """A backbone and a linear head, trained with cross-entropy. The optimiser's defaults are the paper's F.2."""

    def build_network(self, backbone: Backbone, task: Task) -> LinearClassifier:
        return LinearClassifier(backbone, len(task.classes))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": functional.cross_entropy(self.network(batch.images).logits, batch.labels)}
