"""What a policy's network is written with: layers, encoders, memories and action distributions."""

from distrl.backends.protocol import Ops, TrainingOps
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.backends.torch.modules import TorchModule
from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import Array, Weights
from distrl.networks.actions import ActionHead, Distribution, Legality, normal_log_prob
from distrl.networks.actor import Compiled
from distrl.networks.encoders import CNN, ChannelsLast, Encoder, Flatten, KerasEncoder, Module, OneHot, is_image
from distrl.networks.layers import MLP, Activation, Dense
from distrl.networks.normalizer import RunningMoments
from distrl.networks.recurrent import GRU, LSTM, Attention, RecurrentCore
from distrl.networks.sets import MessagePassing, SetAttention
from distrl.networks.torch_encoder import TorchEncoder
from distrl.networks.trunk import Trunk

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "MLP",
    "ActionHead",
    "Activation",
    "Array",
    "Attention",
    "ChannelsLast",
    "Compiled",
    "Dense",
    "Distribution",
    "Encoder",
    "Flatten",
    "KerasEncoder",
    "Legality",
    "MessagePassing",
    "Module",
    "Nest",
    "OneHot",
    "Ops",
    "RecurrentCore",
    "RunningMoments",
    "SetAttention",
    "Spaces",
    "Spec",
    "TensorFlowOps",
    "TorchEncoder",
    "TorchModule",
    "TrainingOps",
    "Trunk",
    "Weights",
    "is_image",
    "nests",
    "normal_log_prob",
    "tf",
]
