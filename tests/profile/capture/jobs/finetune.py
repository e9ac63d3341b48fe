"""An ordinary fine-tuning script for distilgpt2, which knows nothing of gpuprobe."""

import sys

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
texts = [f"Run {n} was slow because rank {n % 8} waited for its data. " * 3 for n in range(128)]
arguments = TrainingArguments(
    output_dir="finetuned",
    max_steps=int(sys.argv[1]),
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(NAME),
    args=arguments,
    train_dataset=[tokenizer(text, truncation=True, max_length=32) for text in texts],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
print("loss", trainer.train().training_loss)
