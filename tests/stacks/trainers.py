"""usage: trainers.py trainer|lightning FOLDER. Each is a real framework's loop, with something slow in it."""

import gc
import sys

import torch


def pad_and_mask(rows):
    for _ in range(400):
        sorted(str(each) for each in range(20_000))
    tokens = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


def end_of_start_up():
    gc.freeze()
    gc.enable()


def trainer(folder):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    end_of_start_up()
    settings = TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
    )
    Trainer(model, settings, pad_and_mask, [{"input_ids": list(range(each, each + 16))} for each in range(99)]).train()


def lightning(folder):
    import lightning

    end_of_start_up()

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
            self.register_buffer("table", torch.ones(20_000_000))

        def training_step(self, batch, _):
            return self.layers(batch).square().mean()

        def validation_step(self, batch, _):
            self.log("loss", self.layers(batch).square().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-5)

    loaders = (torch.utils.data.DataLoader(torch.ones(128 * count, 512), 128) for count in (50, 40))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=15)
    options = {
        "max_epochs": 1,
        "val_check_interval": 10,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_progress_bar": False,
    }
    lightning.Trainer(callbacks=[saving], accelerator="cpu", **options).fit(Classifier(), *loaders)


gc.disable()  # Collections are a third of the time that these frameworks take to import.
torch.set_num_threads(1)
globals()[sys.argv[1]](sys.argv[2])
