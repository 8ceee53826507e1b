from accelerate import Accelerator
from training import make_model, train

accelerator = Accelerator()
print("preparing the model\n", end="", flush=True)
model = accelerator.prepare(make_model())
print("the model is ready\n", end="", flush=True)
train(model, accelerator.device)
