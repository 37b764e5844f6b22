"""This package turns the data that users bring into batches."""

from dubito.data.batches import Batch, BatchReader, Inputs, Placement, as_tensor, require_finite
from dubito.data.prediction import input_batches
from dubito.data.shards import ProcessGroup, Shard
from dubito.data.sources import Data
