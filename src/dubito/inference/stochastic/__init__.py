"""The parts of the methods that train or sample on minibatches."""
