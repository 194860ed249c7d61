# @package _global_
# python train.py +recipe=t5_inference
defaults:
  - override /guard: cure

description: flan-t5-small translates into nothing but padding in fp16, and into German once cured.
metric: val/chrf
fit_in_fp32: true  # this model is only evaluated

model:
  _target_: amp_recipes.recipes.models.translator.Translator
  name: google/flan-t5-small  # a model on huggingface.co, or a folder
  prompt: "Translate to German: "
  batch_size: 4
  max_new_tokens: 16
  sentences:  # each with a right translation
    - [The house is small., Das Haus ist klein.]
    - ["How old are you?", "Wie alt sind Sie?"]
    - [The water is cold., Das Wasser ist kalt.]
    - [I have a question., Ich habe eine Frage.]
    - [This is a good book., Das ist ein gutes Buch.]
    - [We live in a big city., Wir leben in einer großen Stadt.]
    - [The children are in the garden., Die Kinder sind im Garten.]
    - [Thank you for your help., Vielen Dank für Ihre Hilfe.]
