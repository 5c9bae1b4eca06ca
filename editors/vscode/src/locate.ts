// Finds the command that starts the language server.

import { execFile } from "node:child_process";
import * as path from "node:path";
import { promisify } from "node:util";
import { PVSC_EXTENSION_ID, PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";

const PROBE_TIMEOUT_MS = 30_000;

/** How to run autograd-fix, without a subcommand. */
export interface Program {
  command: string;
  args: string[];
}

/** The message tells the user what to do. */
export class ServerMissing extends Error {}

/** The Python extension, unless it is absent or the workspace could make it pick an interpreter of its own. */
export async function pythonExtension(): Promise<PythonExtension | undefined> {
  const usable = vscode.workspace.isTrusted && vscode.extensions.getExtension(PVSC_EXTENSION_ID);
  return usable ? PythonExtension.api() : undefined;
}

export async function locate(cwd: string, log: vscode.LogOutputChannel): Promise<Program> {
  const configured = configuredInterpreter();
  const interpreter = configured ?? (await selectedInterpreter());
  const candidates: Program[] = [];
  if (interpreter) {
    candidates.push({ command: interpreter, args: ["-m", "autograd_fix"] });
  }
  if (!configured) {
    candidates.push({ command: "autograd-fix", args: [] });
  }
  for (const program of candidates) {
    try {
      await promisify(execFile)(program.command, [...program.args, "--version"], { cwd, timeout: PROBE_TIMEOUT_MS });
      return program;
    } catch (error) {
      log.warn(String(error));
    }
  }
  throw new ServerMissing(advice(interpreter));
}

function configuredInterpreter(): string | undefined {
  const setting = vscode.workspace.getConfiguration("autograd-fix").get<string>("interpreter", "");
  if (path.isAbsolute(setting)) {
    return setting;
  }
  // A relative path leads into the workspace even when it comes from the user's own settings.
  const folder = vscode.workspace.isTrusted ? vscode.workspace.workspaceFolders?.[0] : undefined;
  return setting && folder ? path.join(folder.uri.fsPath, setting) : undefined;
}

async function selectedInterpreter(): Promise<string | undefined> {
  const python = await pythonExtension();
  if (!python) {
    return undefined;
  }
  const selected = python.environments.getActiveEnvironmentPath(vscode.workspace.workspaceFolders?.[0]);
  return (await python.environments.resolveEnvironment(selected))?.executable.uri?.fsPath;
}

function advice(interpreter: string | undefined): string {
  const install = 'run "python -m pip install ." in a clone of autograd-fix';
  if (interpreter) {
    return `autograd-fix does not start with ${interpreter}. In that environment, ${install}, or choose another interpreter.`;
  }
  if (!vscode.workspace.isTrusted) {
    return "autograd-fix is not on PATH. Trust this workspace to use its Python environment, or choose an interpreter in your user settings.";
  }
  return `autograd-fix is not on PATH. In your project's environment, ${install}, then choose that environment's interpreter.`;
}
