"""Learn XOR with a manual training loop: `forward`, the derivative of the loss, `backward`."""

from polymlp import Layer, Network

net = Network([Layer(2, 2), Layer(3, 2), Layer(2, 3), Layer(1, 2, "sigmoid")], seed=0)
truth_table = [([0, 0], 0), ([0, 1], 1), ([1, 0], 1), ([1, 1], 0)]

for _ in range(20_000):
    for x, y in truth_table:
        y_hat = net.forward(x)
        net.backward(2 * (y_hat - y), learning_rate=0.01)  # the derivative of (ŷ − y)²

for x, _ in truth_table:
    print(f"{x[0]} XOR {x[1]} = {net.forward(x).item():.2f}")
