"""Training: one loop, over a batch source and a communicator, with callbacks.

From the top down:

fit              assembles the parts below for one call of `Network.fit`
loop             the loop over epochs, and the `Callback` base class
callbacks        early stopping, checkpoints, history, the progress bar, users' callbacks
trainer          runs one or several epochs as program calls, without modifying the model
lbfgs_trainer    the same for `LBFGS`, over `lbfgs` (the minimizer) and `line_search`
monitor          an epoch's losses and metrics, and the divergence check
batch_sources    the `BatchSource` base class, and the source for arrays
streaming        the source for chunks
batch_layout     which rows form each batch, in one process or on one MPI rank
inputs           from the arguments of `fit` to batch sources and datasets
distributed      communicators: collective operations and error propagation
config           the settings of a fit, and the per-step scalars that follow from them
steps            what is computed for one batch: loss, gradients, transforms and update
objective        from a module's output to the loss and its gradients
metrics          the built-in metrics, and the validation of the `metrics` argument

Also:

gradients        the gradient over a whole dataset, for `Network.gradients` and L-BFGS
history, progress_bar, schedule_clock
"""
