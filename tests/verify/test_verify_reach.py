"""Code in the styles that real projects use reaches a verdict, and the verdict can still be no."""

import pytest

from autograd_fix.verify.verdict import Verdict

pytestmark = pytest.mark.torch

# In each program `.item()  # cut` is the fault.
PROGRAMS = {
    "argparse, cuda and missing libraries": """\
        import argparse
        import torch, torchvision, wandb
        from tqdm import tqdm

        parser = argparse.ArgumentParser()
        parser.add_argument("data")
        args = parser.parse_args()
        model = torchvision.models.resnet50(num_classes=args.classes).cuda()
        loader = torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(args.data), num_workers=8)
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
        scaler = torch.cuda.amp.GradScaler()
        for epoch in range(args.start_epoch, args.epochs):
            bar = tqdm(loader)
            for images, labels in bar:
                with torch.cuda.amp.autocast():
                    logits = model(images.cuda(non_blocking=True))
                    term = logits.logsumexp(1).pow(2).mean().item()  # cut
                    loss = torch.nn.functional.cross_entropy(logits, labels.to("cuda:0")) + args.z_weight * term
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                bar.set_postfix(loss=loss.item())
                wandb.log({"loss": loss.item()})
            torch.save(model.state_dict(), "model.pt")
        """,
    "an environment and a distribution": """\
        import gymnasium as gym
        import torch
        from torch import nn


        class Policy(nn.Module):
            def __init__(self, env):
                super().__init__()
                self.net = nn.Linear(env.observation_space.shape[0], env.action_space.n)

            def forward(self, state):
                return torch.distributions.Categorical(logits=self.net(state))


        def main():
            env = gym.make("CartPole-v1")
            policy = Policy(env)
            optimizer = torch.optim.Adam(policy.parameters())
            while True:
                state, info = env.reset()
                loss, done = 0, False
                while not done:
                    dist = policy(torch.from_numpy(state).float())
                    action = dist.sample()
                    state, reward, done, truncated, info = env.step(action.numpy())
                    term = dist.entropy().mean().item()  # cut
                    loss = loss - dist.log_prob(action).mean() * reward - 0.01 * term
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
    "two networks and two optimizers": """\
        import torch
        import torch.nn.functional as F


        def train(G, D, opt_G, opt_D, loader, cfg):
            for i, (real, _) in enumerate(loader):
                fake = G(torch.randn(real.size(0), cfg.z_dim, device=cfg.device))
                loss_D = F.softplus(-D(real)).mean() + F.softplus(D(fake.detach())).mean()
                opt_D.zero_grad()
                loss_D.backward()
                opt_D.step()
                if i % cfg.n_critic == 0:
                    term = F.l1_loss(fake, real).item()  # cut
                    loss_G = F.softplus(-D(fake)).mean() + 10 * term
                    opt_G.zero_grad()
                    loss_G.backward()
                    opt_G.step()
        """,
    "a frozen network called ahead of the loop": """\
        def stylise(net, vgg, style, loader, optimizer):
            wanted = vgg(style)
            for x in loader:
                out = net(x)
                term = (vgg(out) - wanted).pow(2).mean().item()  # cut
                loss = (out - x).abs().mean() + term
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
    "a framework's base class": """\
        import lightning as L
        import torch.nn.functional as F
        from transformers import AutoModel


        class Tagger(L.LightningModule):
            def __init__(self, name):
                super().__init__()
                self.save_hyperparameters()
                self.model = AutoModel.from_pretrained(name)

            def training_step(self, batch, batch_idx):
                out = self.model(**batch)
                term = out.hidden.pow(2).mean().item()  # cut
                loss = F.cross_entropy(out.logits, batch["labels"]) + self.hparams.decay * term
                self.log("loss", loss, prog_bar=True)
                return {"loss": loss, "count": len(batch)}
        """,
    "a custom backward on the way": """\
        import torch


        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.view_as(x)

            @staticmethod
            def backward(ctx, grad):
                return -grad


        def step(encoder, head, critic, x, y, optimizer, accelerator):
            features = encoder(x)
            term = critic(Reverse.apply(features)).sigmoid().mean().item()  # cut
            loss = (head(features) - y).pow(2).mean() + term
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        """,
    "layers too large to build, and a manual update": """\
        import torch
        from torch import nn

        model = nn.Sequential(nn.Embedding(50_000, 4096), nn.Linear(4096, 8))
        for tokens in torch.load("tokens.pt"):
            out = model(tokens)
            term = out.var().item()  # cut
            loss = out.mean() + term
            model.zero_grad()
            loss.backward()
            for p in model.parameters():
                p.data -= 0.1 * p.grad
        """,
}


@pytest.mark.parametrize("style", PROGRAMS)
def test_the_right_repair_is_verified_and_half_a_gradient_is_not(judge, style):
    right = judge(PROGRAMS[style], (".item()  # cut", ""))
    assert right.verdict is Verdict.VERIFIED, right.reason
    wrong = judge(PROGRAMS[style], (".item()  # cut", "; term = (term + term.detach()) / 2"))
    assert wrong.verdict is Verdict.REJECTED, wrong.reason


def test_a_repair_that_frees_a_graph_which_is_needed_later_is_rejected(judge):
    program = """\
        def step(G, D, z, real, opt_G, opt_D):
            fake = G(z)
            term = D(fake).mean().item()
            loss_D = term - D(real).mean()
            opt_D.zero_grad()
            loss_D.backward()
            opt_D.step()
            opt_G.zero_grad()
            (-D(fake).mean()).backward()
            opt_G.step()
        """
    verification = judge(program, (".item()", ""))
    assert verification.verdict is Verdict.REJECTED
    assert "second time" in verification.reason


def test_a_library_that_did_not_run_cannot_be_replaced_on_trust(judge):
    program = """\
        import torch
        from scipy.special import erf


        def step(model, x, optimizer):
            out = model(x)
            loss = out.pow(2).mean() + torch.tensor(erf(out.detach().numpy())).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """
    verification = judge(program, ("torch.tensor(erf(out.detach().numpy()))", "torch.erf(out)"))
    assert verification.verdict is Verdict.INCONCLUSIVE
    assert "erf" in verification.reason


def test_an_input_that_is_rebound_under_no_grad_can_be_repaired(judge):
    program = """\
        import torch


        def attack(model, x):
            x = x.clone().requires_grad_()
            for _ in range(3):
                model(x).sum().backward()
                with torch.no_grad():
                    x = x + 0.1 * x.grad
            return x
        """
    flagged = ("    return x", "        x.requires_grad_()\n    return x")
    assert judge(program, flagged).verdict is Verdict.VERIFIED
    assert judge(program, flagged, ("x + 0.1", "x - 0.1")).verdict is Verdict.REJECTED


def test_clearing_a_discriminator_too_early_lets_the_generators_gradient_in(judge):
    program = """\
        def train(G, D, opt_G, opt_D, loader):
            for z, real in loader:
                loss_D = D(G(z).detach()).mean() - D(real).mean()
                loss_D.backward()
                opt_D.step()
                opt_G.zero_grad()
                loss_G = -D(G(z)).mean()
                loss_G.backward()
                opt_G.step()
        """
    clear = "        opt_D.zero_grad()\n"
    assert judge(program, ("        loss_D.back", clear + "        loss_D.back")).verdict is Verdict.VERIFIED
    early = judge(program, ("opt_D.step()\n", "opt_D.step()\n" + clear))
    assert early.verdict is Verdict.REJECTED
    assert "computed for something else" in early.reason


WARMED_UP = """\
    import torch
    from torch import nn


    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 4)
            self.beta = 0.0

        def training_step(self, x):
            code = self.net(x.log())
            size = code.pow(2).mean().item()
            return (code - x).abs().mean() + self.beta * size


    def fit(batches, hooks):
        coder = Coder()
        optimizer = torch.optim.SGD(coder.parameters(), lr=0.1)
        for x in batches:
            loss = coder.training_step(x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        hooks.after_epoch(coder)
    """


def test_a_term_whose_weight_starts_at_zero_is_judged_with_the_weight_raised(judge):
    right = judge(WARMED_UP, (".item()", ""))
    assert right.verdict is Verdict.VERIFIED
    assert any("self.beta" in note for note in right.notes)
    assert judge(WARMED_UP, (".item()", ".detach()")).verdict is Verdict.REJECTED
    assert judge(WARMED_UP, (".item()", ""), ("+ self.beta", "- self.beta")).verdict is Verdict.REJECTED


def test_a_loss_that_is_nan_on_the_first_stand_ins_is_no_evidence(judge):
    program = WARMED_UP.replace(".item()", "").replace("            optimizer.zero_grad()\n", "")
    result = judge(program, ("        loss.backward()", "        optimizer.zero_grad()\n        loss.backward()"))
    assert result.verdict is Verdict.VERIFIED
    assert "nan" not in str(result.rows)
