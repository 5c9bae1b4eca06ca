// Runs the packaged extension in a throwaway code-server on loopback, and opens it in headless Chromium.

import assert from "node:assert";
import { execFileSync, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import process from "node:process";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

export const REPOSITORY = path.resolve(import.meta.dirname, "../../..");
const VSIX = path.resolve(import.meta.dirname, "../autograd-fix.vsix");
const TIMEOUT_MS = 60_000;

const QUIET_EDITOR = {
  "chat.disableAIFeatures": true,
  "editor.minimap.enabled": false,
  "editor.stickyScroll.enabled": false,
  "extensions.autoCheckUpdates": false,
  "extensions.ignoreRecommendations": true,
  "files.autoSave": "off",
  "git.enabled": false,
  "security.workspace.trust.startupPrompt": "never",
  "telemetry.telemetryLevel": "off",
  "workbench.enableExperiments": false,
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.startupEditor": "none",
};
const OFFLINE_BROWSER = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

export function which(program) {
  const found = process.env.PATH.split(path.delimiter).find((folder) => fs.existsSync(path.join(folder, program)));
  if (!found) {
    throw new Error(`${program} is not on PATH`);
  }
  return path.join(found, program);
}

function write(folder, files) {
  for (const [name, text] of Object.entries(files)) {
    fs.mkdirSync(path.dirname(path.join(folder, name)), { recursive: true });
    fs.writeFileSync(path.join(folder, name), text);
  }
}

/** The part of the Python extension's API that reports the selected environment. */
function mockPythonExtension(interpreter) {
  const manifest = { name: "python", publisher: "ms-python", version: "0.0.1", main: "main.js" };
  return {
    "package.json": JSON.stringify({ ...manifest, engines: { vscode: "^1.91.0" }, activationEvents: [] }),
    "main.js": `exports.activate = () => ({ environments: {
      getActiveEnvironmentPath: () => ({ path: ${JSON.stringify(interpreter)} }),
      resolveEnvironment: async ({ path }) => ({ executable: { uri: { fsPath: path } } }),
      onDidChangeActiveEnvironmentPath: () => ({ dispose() {} }),
    } });`,
  };
}

/**
 * Calls `use(page, project)` with an editor on a new folder that holds `files`.
 * `onPath: false` hides `autograd-fix` from PATH, and `selected` is the Python extension's interpreter.
 */
export async function withEditor({ files, settings = {}, trusted = true, onPath = true, selected, scale = 1 }, use) {
  const home = fs.mkdtempSync(path.join(os.tmpdir(), "autograd-fix-editor-"));
  const project = path.join(home, "project");
  write(project, files);
  write(home, { "data/User/settings.json": JSON.stringify({ ...QUIET_EDITOR, ...settings }), "config.yaml": "{}" });
  if (selected) {
    write(path.join(home, "extensions/ms-python.python-0.0.1"), mockPythonExtension(selected));
  }
  const codeServer = which("code-server");
  // conda-forge's code-server runs the first `node` on PATH, and needs the version that is installed beside it.
  const folders = [path.dirname(codeServer), ...process.env.PATH.split(path.delimiter)];
  const env = {
    ...process.env,
    PATH: folders.filter((folder) => onPath || !fs.existsSync(path.join(folder, "autograd-fix"))).join(path.delimiter),
    EXTENSIONS_GALLERY: "{}",
    PASSWORD: randomUUID(),
    VSCODE_CLI: "1", // or a login shell would replace PATH
    XDG_DATA_HOME: home,
  };
  const flags = [
    ...["--config", path.join(home, "config.yaml")],
    ...["--user-data-dir", path.join(home, "data"), "--extensions-dir", path.join(home, "extensions")],
    ...["--disable-telemetry", "--disable-update-check", "--disable-proxy"],
    ...(trusted ? ["--disable-workspace-trust"] : []),
  ];
  let server, browser;
  try {
    execFileSync(codeServer, [...flags, "--install-extension", VSIX], { env });
    // In a process group of its own, so that the extension host and the language server end with it.
    server = spawn(codeServer, [...flags, "--auth", "password", "--bind-addr", "127.0.0.1:0"], {
      env,
      detached: true,
      stdio: ["ignore", "pipe", "ignore"],
    });
    const address = await listeningAddress(server);
    browser = await chromium.launch({ executablePath: which("chromium"), args: OFFLINE_BROWSER });
    const page = await browser.newPage({ viewport: { width: 1100, height: 680 }, deviceScaleFactor: scale });
    page.setDefaultTimeout(TIMEOUT_MS);
    await page.request.post(`${address}login`, { form: { password: env.PASSWORD }, maxRedirects: 0 });
    await page.goto(`${address}?folder=${encodeURIComponent(project)}`);
    await use(page, project).catch(async (error) => {
      await page.screenshot({ path: path.resolve(import.meta.dirname, `../dist/failure-${path.basename(home)}.png`) });
      process.stderr.write(extensionLog(path.join(home, "data/logs")));
      throw error;
    });
  } finally {
    await browser?.close();
    if (server?.exitCode === null) {
      process.kill(-server.pid);
      await once(server, "exit");
    }
    fs.rmSync(home, { recursive: true, force: true, maxRetries: 5 });
  }
}

function extensionLog(folder) {
  const logs = fs.readdirSync(folder, { recursive: true }).filter((name) => name.endsWith("autograd-fix.log"));
  return logs.map((name) => fs.readFileSync(path.join(folder, name), "utf8")).join("");
}

async function listeningAddress(server) {
  for await (const line of createInterface(server.stdout)) {
    const address = /listening on (http:\S+)/.exec(line)?.[1];
    if (address) {
      server.stdout.resume();
      return address;
    }
  }
  throw new Error("code-server ended before it listened");
}

export async function openFile(page, name) {
  await page.getByRole("treeitem", { name, exact: true }).dblclick();
  await page.locator(".view-line").first().waitFor();
}

export async function runCommand(page, title) {
  await page.keyboard.press("F1");
  await page.locator(".quick-input-box input").fill(`>${title}`);
  await page.locator(".quick-input-list .monaco-list-row", { hasText: title }).first().click();
}

export const underline = (page) => page.locator(".squiggly-warning");

/** Moves to the first problem, opens the light bulb's menu, and gives its entry whose title matches. */
export async function quickFix(page, title) {
  await underline(page).first().waitFor();
  const box = await underline(page).first().boundingBox();
  await page.mouse.click(box.x + box.width - 4, box.y + box.height / 2);
  await page.mouse.move(0, 0);
  await page.locator(".lightBulbWidget, [class*='codicon-gutter-lightbulb']").filter({ visible: true }).first().waitFor();
  await page.keyboard.press("Control+.");
  const entry = page.locator(".action-widget .monaco-list-row", { hasText: title });
  await entry.waitFor();
  return entry;
}

/** Takes the menu's focused entry, and waits until the problem has gone. */
export async function acceptQuickFix(page) {
  await page.keyboard.press("Enter");
  await underline(page).first().waitFor({ state: "detached" });
}

/** Saves every file, and waits for one of them to hold `text`. */
export async function saveAndExpect(page, file, text) {
  await runCommand(page, "File: Save All Files");
  const deadline = Date.now() + TIMEOUT_MS;
  while (!fs.readFileSync(file, "utf8").includes(text)) {
    assert(Date.now() < deadline, `${file} does not hold ${text}:\n${fs.readFileSync(file, "utf8")}`);
    await page.waitForTimeout(100);
  }
}
