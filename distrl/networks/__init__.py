"""What a policy's network is written with. `docs/api.md` describes each name."""

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import Array, Weights
from distrl.networks.actions import ActionHead, Distribution, Legality, normal_log_prob
from distrl.networks.attention import Attention
from distrl.networks.compiled import Compiled
from distrl.networks.encoders import CNN, ChannelsLast, Encoder, Flatten, Module, OneHot, is_image
from distrl.networks.keras_encoder import KerasEncoder
from distrl.networks.layers import MLP, Activation, Dense
from distrl.networks.ops import Ops, TensorFlowOps
from distrl.networks.recurrent import GRU, LSTM, RecurrentCore
from distrl.networks.sets import MessagePassing, SetAttention
from distrl.networks.statistics import RunningMoments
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
    "Trunk",
    "Weights",
    "is_image",
    "nests",
    "normal_log_prob",
    "tf",
]
