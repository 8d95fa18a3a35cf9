"""A Trainer script whose global batch is 12 on any number of ranks:  FOLDER [CHECKPOINT]"""

import os
import sys

import torch
import transformers

from lockstep.transformers import Trainer

sys.path.append(os.path.join(os.path.dirname(__file__), "../trainer"))
from heads import case_of, padded

torch.set_default_dtype(torch.float64)
case = case_of("pretraining", 29)
arguments = transformers.TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=2,
    gradient_accumulation_steps=6 // int(os.environ.get("WORLD_SIZE", "1")),
    learning_rate=0.01,
    num_train_epochs=2,
    save_steps=2,
)
trainer = Trainer(case.model, arguments, padded, case.samples, case.samples)
trainer.train(*sys.argv[2:])
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
