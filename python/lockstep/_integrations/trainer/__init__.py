"""Puts Hugging Face's trainers on Lockstep's loader and `DataParallel`.

Note [The trainer's terms]
A *device batch* is what the script's loader collates: `per_device_train_batch_size` samples. A
*pass* runs the model forward and backward on a rank's device batch. A *step* is
`gradient_accumulation_steps` passes on each rank, and its samples are the *global batch*. Device
batches are *dealt* to the ranks in turn, so they are the same at any number of ranks. A rank that
is left without one gets a filler.

Within a pass the trainer is made to behave as one process that does not accumulate, so its loss is
that of the device batch alone. The core then gives that loss its share of the global batch's.
"""
