"""A plain PyTorch script, which keeps its own values under the names that they are saved by."""

import os

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.drop, self.fc2 = nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 3)

    def forward(self, inputs):
        return self.fc2(self.drop(nn.functional.relu(self.fc1(inputs), inplace=True)))


def train(prepare=lambda model, loss: None, set_mode=lambda name: None, seed=0):
    torch.manual_seed(seed)
    model, criterion, seen = Net(), nn.CrossEntropyLoss(), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    prepare(model, criterion)
    for step in range(5):
        set_mode("TRAIN" if (is_training := step != 2) else "EVAL")
        inputs, labels = torch.randn(8, 4), torch.randint(3, [8])
        own = {f"Net_{name}": each.detach().clone() for name, each in model.named_parameters()}
        own["fc1_output_0"] = nn.functional.linear(inputs, model.fc1.weight, model.fc1.bias)
        own["Net_output_0"] = scores = model.train(is_training)(inputs)
        own["CrossEntropyLoss_output_0"] = loss = criterion(scores, labels)
        own |= {"Net_input_0": inputs, "CrossEntropyLoss_input_1": labels}
        if is_training:
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            own["Net.relu_output_0"] = own["fc1_output_0"].relu()
            own |= {f"gradient/Net_{name}": p.grad.clone() for name, p in model.named_parameters()}
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        seen |= {(name, step): value.detach() for name, value in own.items()}
    return seen


if __name__ == "__main__":
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    torch.save(train(seed=rank), f"{rank}.pt")
