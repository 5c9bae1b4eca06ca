// Starts the language server, and restarts it when a setting, the interpreter or the workspace's trust changes.

import * as vscode from "vscode";
import { LanguageClient } from "vscode-languageclient/node";
import { locate, pythonExtension, ServerMissing } from "./locate";

const NAME = "autograd-fix";

let client: LanguageClient | undefined;
// Starts and stops take turns, so that two quick changes cannot leave two servers running.
let lastTurn = Promise.resolve();

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const log = vscode.window.createOutputChannel(NAME, { log: true });

  function restart(): Promise<void> {
    lastTurn = lastTurn
      .then(stop)
      // `python -m` imports from its working folder, so that folder must not be the user's project.
      .then(() => start(context.extensionPath, log))
      .catch((error: unknown) => void explain(error, log));
    return lastTurn;
  }

  async function followInterpreter(): Promise<void> {
    try {
      const python = await pythonExtension();
      if (python) {
        context.subscriptions.push(python.environments.onDidChangeActiveEnvironmentPath(restart));
      }
    } catch (error) {
      log.warn(String(error));
    }
    await restart();
  }

  context.subscriptions.push(
    log,
    vscode.commands.registerCommand(`${NAME}.restart`, restart),
    vscode.workspace.onDidGrantWorkspaceTrust(followInterpreter),
    vscode.workspace.onDidChangeConfiguration((event) => event.affectsConfiguration(NAME) && restart()),
  );
  await followInterpreter();
}

export function deactivate(): Promise<void> {
  return lastTurn.then(stop);
}

async function start(cwd: string, log: vscode.LogOutputChannel): Promise<void> {
  const { command, args } = await locate(cwd, log);
  log.info(`Starting ${[command, ...args].join(" ")} server`);
  client = new LanguageClient(
    NAME,
    NAME,
    { command, args: [...args, "server"], options: { cwd } },
    {
      documentSelector: ["file", "untitled", "vscode-notebook-cell"].map((scheme) => ({ scheme, language: "python" })),
      initializationOptions: {
        verify: vscode.workspace.isTrusted,
        device: vscode.workspace.getConfiguration(NAME).get<string>("device"),
      },
      outputChannel: log,
    },
  );
  await client.start();
}

async function stop(): Promise<void> {
  const stopping = client;
  client = undefined;
  if (stopping?.isRunning()) {
    await stopping.dispose();
  }
}

async function explain(error: unknown, log: vscode.LogOutputChannel): Promise<void> {
  const message = error instanceof ServerMissing ? error.message : `${NAME} did not start: ${String(error)}`;
  log.error(message);
  const buttons: Record<string, () => unknown> = {
    "Choose Interpreter": chooseInterpreter,
    Retry: () => vscode.commands.executeCommand(`${NAME}.restart`),
    "Show Log": () => {
      log.show();
    },
  };
  const pressed = await vscode.window.showWarningMessage(message, ...Object.keys(buttons));
  await buttons[pressed ?? ""]?.();
}

async function chooseInterpreter(): Promise<void> {
  if (!vscode.workspace.getConfiguration(NAME).get("interpreter") && (await pythonExtension())) {
    await vscode.commands.executeCommand("python.setInterpreter");
  } else {
    await vscode.commands.executeCommand("workbench.action.openSettings", `${NAME}.interpreter`);
  }
}
