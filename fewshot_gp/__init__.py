"""Bayesian few-shot image classification with Gaussian processes.

Each name is imported when it is first used, so importing the package loads neither torch nor Lightning.
"""

from typing import TYPE_CHECKING, Any

from fewshot_gp._util.lazy import import_export
from fewshot_gp._util.version import __version__
from fewshot_gp.errors import FewShotError

if TYPE_CHECKING:
    from fewshot_gp.api.anomaly_detector import AnomalyDetector
    from fewshot_gp.api.answers import Answer
    from fewshot_gp.api.classifier import ImageClassifier
    from fewshot_gp.api.estimator import GPEnsembleClassifier
    from fewshot_gp.api.explaining.explanation import Explanation
    from fewshot_gp.api.inspection.answers import Inspection
    from fewshot_gp.api.inspection.pages import DefectMap
    from fewshot_gp.api.pile import Pile
    from fewshot_gp.api.shares import Shares
    from fewshot_gp.api.tagging.answers import MultiLabelAnswer
    from fewshot_gp.encoders.settings import ReadingOptions
    from fewshot_gp.evaluation import (
        Accuracy,
        BrierScore,
        CalibrationCallback,
        ExpectedCalibrationError,
        MaximumCalibrationError,
        NegativeLogLikelihood,
        ThresholdedAdaptiveCalibrationError,
    )
    from fewshot_gp.methods import (
        CDKT,
        AnomalyDataModule,
        Episode,
        EpisodicDataModule,
        FeatureDataModule,
        GPAnomaly,
        GPEnsemble,
        GPMultiLabel,
        MultiLabelDataModule,
        method_class,
    )
    from fewshot_gp.records import Prediction
    from fewshot_gp.saved import SavedModel

__all__ = [
    "CDKT",
    "Accuracy",
    "AnomalyDataModule",
    "AnomalyDetector",
    "Answer",
    "BrierScore",
    "CalibrationCallback",
    "DefectMap",
    "Episode",
    "EpisodicDataModule",
    "ExpectedCalibrationError",
    "Explanation",
    "FeatureDataModule",
    "FewShotError",
    "GPAnomaly",
    "GPEnsemble",
    "GPEnsembleClassifier",
    "GPMultiLabel",
    "ImageClassifier",
    "Inspection",
    "MaximumCalibrationError",
    "MultiLabelAnswer",
    "MultiLabelDataModule",
    "NegativeLogLikelihood",
    "Pile",
    "Prediction",
    "ReadingOptions",
    "SavedModel",
    "Shares",
    "ThresholdedAdaptiveCalibrationError",
    "__version__",
    "method_class",
]

_NAMES_BY_MODULE = {
    "api.answers": ["Answer"],
    "api.classifier": ["ImageClassifier"],
    "api.estimator": ["GPEnsembleClassifier"],
    "api.explaining.explanation": ["Explanation"],
    "api.inspection.answers": ["Inspection"],
    "api.anomaly_detector": ["AnomalyDetector"],
    "api.inspection.pages": ["DefectMap"],
    "api.pile": ["Pile"],
    "api.shares": ["Shares"],
    "api.tagging.answers": ["MultiLabelAnswer"],
    "encoders.settings": ["ReadingOptions"],
    "evaluation": [
        "Accuracy",
        "BrierScore",
        "CalibrationCallback",
        "ExpectedCalibrationError",
        "MaximumCalibrationError",
        "NegativeLogLikelihood",
        "ThresholdedAdaptiveCalibrationError",
    ],
    "methods": [
        "CDKT",
        "AnomalyDataModule",
        "GPAnomaly",
        "Episode",
        "EpisodicDataModule",
        "FeatureDataModule",
        "GPEnsemble",
        "GPMultiLabel",
        "MultiLabelDataModule",
        "method_class",
    ],
    "records": ["Prediction"],
    "saved": ["SavedModel"],
}


def __getattr__(name: str) -> Any:
    return import_export(__name__, _NAMES_BY_MODULE, name)


def __dir__() -> list[str]:
    return list(__all__)
