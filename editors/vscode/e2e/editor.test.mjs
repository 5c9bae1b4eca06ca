import assert from "node:assert";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import { acceptQuickFix, openFile, quickFix, saveAndExpect, underline, which, withEditor } from "./editor.mjs";

const PYTHON = path.join(path.dirname(which("autograd-fix")), "python");
const MEASURES = "def gap(guess, target):\n    return (guess - target).abs().mean().item()\n";
const TRAIN = `import torch
from measures import gap


def train(model, x, y, history):
    guess = model(x)
    distance = gap(guess, y)
    history.append(round(distance, 3))
    (guess.pow(2).mean() + distance).backward()
`;
const PROJECT = { "measures.py": MEASURES, "train.py": TRAIN };

test("the selected environment's server repairs two files, and one undo takes both back", () =>
  withEditor(
    // The package in the project must not shadow the installed one.
    { files: { ...PROJECT, "autograd_fix/__init__.py": "raise SystemExit(1)" }, onPath: false, selected: PYTHON },
    async (page, project) => {
      await openFile(page, "measures.py");
      await quickFix(page, "(verified on ");
      await acceptQuickFix(page);
      await saveAndExpect(page, path.join(project, "train.py"), "round(distance.item(), 3)");
      await saveAndExpect(page, path.join(project, "measures.py"), ".mean()\n");
      await page.keyboard.press("Control+z");
      await underline(page).waitFor();
      await saveAndExpect(page, path.join(project, "train.py"), TRAIN);
      await saveAndExpect(page, path.join(project, "measures.py"), MEASURES);
    },
  ));

test("a notebook is fixed on save", () => {
  const sources = [
    "%matplotlib inline\nimport torch\nw = torch.ones(3, requires_grad=True)",
    "name = '🔥'; loss = w.pow(2).sum() + w.abs().sum().item()",
    "loss.backward()",
  ];
  const cells = sources.map((source) => ({ cell_type: "code", source, metadata: {}, outputs: [], execution_count: null }));
  const notebook = { cells, metadata: { language_info: { name: "python" } }, nbformat: 4, nbformat_minor: 4 };
  const settings = {
    "editor.codeActionsOnSave": { "source.fixAll": "explicit" },
    "notebook.codeActionsOnSave": { "notebook.source.fixAll": "explicit" },
  };
  return withEditor({ files: { "fit.ipynb": JSON.stringify(notebook) }, settings }, async (page, project) => {
    // Until its extensions have loaded, VS Code opens a notebook as JSON.
    await page.waitForFunction(() => globalThis.performance.getEntriesByName("code/didLoadExtensions").length);
    await openFile(page, "fit.ipynb");
    await quickFix(page, "(verified on ");
    await page.keyboard.press("Escape");
    await page.keyboard.press("Home");
    await page.keyboard.type("n = 1; ");
    await page.keyboard.press("Control+s");
    await underline(page).waitFor({ state: "detached" });
    const repaired = `"n = 1; ${sources[1].replace(".item()", "")}"`;
    await saveAndExpect(page, path.join(project, "fit.ipynb"), repaired);
  });
});

test("Restricted Mode shows findings, and runs nothing from the workspace", () => {
  const files = {
    ...PROJECT,
    "python.sh": '#!/bin/sh\ntouch "$0.ran"\n',
    ".vscode/settings.json": JSON.stringify({ "autograd-fix.interpreter": "python.sh" }),
  };
  return withEditor({ files, trusted: false }, async (page, project) => {
    fs.chmodSync(path.join(project, "python.sh"), 0o755);
    await openFile(page, "measures.py");
    await quickFix(page, "(not verified)");
    assert(!fs.existsSync(path.join(project, "python.sh.ran")));
  });
});

test("a missing server gets advice", () =>
  withEditor({ files: PROJECT, onPath: false }, async (page) => {
    await openFile(page, "train.py");
    const advice = page.locator(".notification-toast", { hasText: "autograd-fix is not on PATH" });
    await advice.getByRole("button", { name: "Choose Interpreter" }).click();
    await page.locator(".settings-editor").getByText("has autograd-fix installed").waitFor();
  }));
