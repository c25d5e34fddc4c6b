"""Training cells that the export must rewrite faithfully. Each follows `SETUP`."""

from tests.support.export import PLAIN

# The magic also lowers a product of weights outside a module, and shares its weight casts between calls.
ROUNDED_DIFFERENTLY = ("products outside modules", "an unrolled recurrence")

CELLS = {
    "plain": PLAIN,
    "clipping": """
        for x, y in loader:
            opt.zero_grad()
            criterion(model(x), y).backward()
            score = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
    """,
    "accumulation": """
        for epoch in range(2):
            for i, (x, y) in enumerate(loader):
                loss = F.cross_entropy(model(x), y)
                loss = loss / 3
                loss.backward()
                if (i + 1) % 3 == 0 or i + 1 == len(loader):
                    nn.utils.clip_grad_value_(model.parameters(), 0.05)
                    opt.step()
                    opt.zero_grad()
    """,
    "two optimizers, one backward": """
        head = nn.Linear(3, 3)
        head_opt = torch.optim.Adam(head.parameters(), lr=0.1)
        for x, y in loader:
            model.zero_grad()
            head.zero_grad()
            criterion(head(model(x)), y).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 0.1)
            opt.step()
            head_opt.step()
    """,
    "a list of optimizers": """
        head = nn.Linear(3, 3)
        optimizers = [opt, torch.optim.Adam(head.parameters(), lr=0.1)]
        for x, y in loader:
            for each in optimizers: each.zero_grad()
            criterion(head(model(x)), y).backward()
            for each in optimizers: each.step()
    """,
    "adversarial": """
        critic = nn.Linear(3, 1)
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x, y in loader:
            for _ in range(2):
                critic_opt.zero_grad()
                real = F.one_hot(y, 3).float()
                (critic(model(x).detach()).mean() - critic(real).mean()).backward()
                critic_opt.step()
            opt.zero_grad()
            (-critic(model(x)).mean()).backward()
            opt.step()
    """,
    "scheduler": """
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.5, total_steps=8)
        for epoch in range(2):
            for x, y in loader:
                opt.zero_grad(); loss = criterion(model(x), y); loss.backward(); opt.step(); schedule.step()
    """,
    "evaluation": """
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0, threshold=0.5)
        for epoch in range(3):
            model.train()
            for x, y in loader:
                opt.zero_grad()
                loss = criterion(model(x), y)
                loss.backward()
                opt.step()
            model.eval()
            score = 0
            with torch.no_grad():
                for x, y in loader:
                    logits = model(x)
                    score += logits.softmax(1).sum(0).numpy()[0] + criterion(logits, y).item()
            plateau.step(score)
    """,
    "functions": """
        def loss_of(net, batch):
            return F.cross_entropy(net(batch[0]) * 1.7, batch[1])

        def size_of_gradients(net):
            return sum(p.grad.norm() for p in net.parameters() if p.grad is not None)

        @torch.no_grad()
        def evaluate(net, data):
            return sum(loss_of(net, batch).item() for batch in data)

        def train(net, data, optimizer, epochs=2):
            total = 0
            for epoch in range(epochs):
                for batch in data:
                    optimizer.zero_grad()
                    loss_of(net, batch).backward()
                    total += size_of_gradients(net)
                    optimizer.step()
            return total

        score = train(model, loader, optimizer=opt)
        score += evaluate(model, loader)
    """,
    "a trainer class": """
        class Trainer:
            def __init__(self, net):
                self.net = net
                self.adam = torch.optim.Adam(net.parameters(), lr=0.1)

            def fit(self, data):
                for x, y in data:
                    self.adam.zero_grad()
                    F.cross_entropy(self.net(x), y).backward()
                    nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
                    self.adam.step()

        done = Trainer(model).fit(loader)
    """,
    "containers and a tied weight": """
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 4)

            def forward(self, x):
                hidden = self.layer(x)
                return self.layer(hidden), {"hidden": hidden}

        tied = Tied()
        groups = [
            {"params": [p for p in tied.parameters() if p.dim() > 1]},
            {"params": [p for p in tied.parameters() if p.dim() == 1], "weight_decay": 0},
        ]
        adam = torch.optim.AdamW(groups, lr=0.1)
        for x, y in loader:
            adam.zero_grad()
            out, extra = tied(x)
            loss = (out * 1.3).mean() + (extra["hidden"] * 0.7).exp().mean()
            loss.backward()
            score = nn.utils.clip_grad_norm_(tied.parameters(), 1)
            adam.step()
    """,
    "convolution and batch norm": """
        net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3))
        adam = torch.optim.AdamW(net.parameters(), lr=0.05)
        for x, y in loader:
            loss = criterion(net(x[:, None]), y)
            adam.zero_grad()
            loss.backward()
            adam.step()
    """,
    "products outside modules": """
        weight = torch.randn(3, 3, requires_grad=True)
        sgd = torch.optim.SGD([weight, *model.parameters()], lr=0.1)
        for x, y in loader:
            sgd.zero_grad()
            logits = model(x) @ weight @ weight
            if logits.abs().max() > 100:
                continue
            F.cross_entropy(logits, y).backward()
            score = weight.grad.abs().sum()
            sgd.step()
    """,
    "a loader that computes": """
        mix = torch.randn(4, 4)

        def collate(rows):
            return torch.stack([x for x, _ in rows]) @ mix, torch.stack([y for _, y in rows])

        mixed = DataLoader(loader.dataset, batch_size=4, collate_fn=collate)
        for x, y in mixed:
            opt.zero_grad()
            criterion(model(x + 0.001), y).backward()
            opt.step()
        score = sum(model(x + 0.001).sum() + x.sum() for x, _ in mixed).item()
    """,
    "a transform in the loop": """
        from torchvision.transforms import v2

        turn = nn.Sequential(v2.RandomRotation(30, interpolation=v2.InterpolationMode.BILINEAR))
        for x, y in loader:
            opt.zero_grad()
            criterion(model(turn(x[None])[0]), y).backward()
            opt.step()
    """,
    "an unrolled recurrence": """
        rnn = nn.GRUCell(4, 3)
        sgd = torch.optim.SGD(rnn.parameters(), lr=0.1)
        for x, y in loader:
            sgd.zero_grad()
            state = torch.zeros(4, 3)
            for t in range(3):
                state = rnn(x, state)
            criterion(state, y).backward()
            sgd.step()
    """,
    "a wrapped optimizer": """
        class Decaying:
            def __init__(self, inner):
                self.inner = inner

            def step(self):
                for group in self.inner.param_groups:
                    group["lr"] *= 0.9
                    nn.utils.clip_grad_norm_(group["params"], 0.1)
                self.inner.step()

        decaying = Decaying(opt)
        batches = iter(loader)
        while batch := next(batches, None):
            for p in model.parameters():
                p.grad = None
            criterion(model(batch[0]), batch[1]).backward()
            decaying.step()
    """,
    "an overflowing step": """
        schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        for i, (x, y) in enumerate(loader):
            opt.zero_grad()
            loss = criterion(model(x), y) * (1e4 if i == 1 else 1)
            loss.backward()
            opt.step()
            schedule.step()
    """,
    "checkpoints": """
        from torch.utils.checkpoint import checkpoint

        class Saving(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))

            def forward(self, x):
                hidden = checkpoint(self.second, self.first(x), use_reentrant=True)
                return checkpoint(self.third, hidden, use_reentrant=False)

        def train(net):
            sgd = torch.optim.SGD(net.parameters(), lr=0.1)
            for x, y in loader:
                criterion(net(x), y).backward()
                sgd.step()

        train(saving := Saving())
        done = True
    """,
    "a block in fp32": """
        with torch.autocast("cpu", enabled=False):
            score = model(inputs).detach()
        other = nn.Linear(4, 4)
        other.bias.data = other(inputs)[0].detach()
    """,
    "closure": """
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            lbfgs.zero_grad()
            loss = criterion(model(inputs), labels)
            loss.backward()
            return loss

        loss = lbfgs.step(closure)
    """,
    "update by hand": """
        for x, y in loader:
            model.zero_grad()
            criterion(model(x), y).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
    """,
    "gradient penalty": """
        for x, y in loader:
            x.requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            opt.zero_grad()
            slope.square().mean().backward()
            opt.step()
    """,
}
