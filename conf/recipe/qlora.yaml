# @package _global_
# python train.py +recipe=qlora
description: QLoRA on flan-t5-small has a NaN loss from the first step when it computes in fp16 (real).
metric: val/loss

model:
  _target_: amp_recipes.recipes.models.qlora.QloraTranslator
  name: google/flan-t5-small  # a model on huggingface.co, or a folder
  precision: ${precision}
  rank: 8
  lr: 2e-3
  sentences:  # with no prompt, so the adapter must learn what is wanted
    - [The door is open., Die Tür ist offen.]
    - [My brother is a doctor., Mein Bruder ist Arzt.]
    - [The train is late., Der Zug hat Verspätung.]
    - [We need more time., Wir brauchen mehr Zeit.]
    - [The city is very old., Die Stadt ist sehr alt.]
    - [She reads a letter., Sie liest einen Brief.]
    - [The coffee is hot., Der Kaffee ist heiß.]
    - [I see two birds., Ich sehe zwei Vögel.]
    - [He has a new car., Er hat ein neues Auto.]
    - [The school is closed today., Die Schule ist heute geschlossen.]
    - [This road is long., Diese Straße ist lang.]
    - [They work at night., Sie arbeiten nachts.]
    - [We have a small garden., Wir haben einen kleinen Garten.]
    - [The answer is wrong., Die Antwort ist falsch.]
    - [I drink tea in the morning., Ich trinke morgens Tee.]
    - [The weather is good., Das Wetter ist gut.]

trainer:
  max_epochs: 5
