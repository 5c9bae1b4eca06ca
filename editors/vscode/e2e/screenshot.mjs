// Takes a quick fix in the packaged extension, and saves the picture for docs/editors.md on the way.

import fs from "node:fs";
import path from "node:path";
import { acceptQuickFix, openFile, quickFix, REPOSITORY, runCommand, saveAndExpect, withEditor } from "./editor.mjs";

const files = { "fit_line.py": fs.readFileSync(path.join(REPOSITORY, "examples/fit_line.py"), "utf8") };
const settings = { "breadcrumbs.enabled": false, "workbench.activityBar.location": "hidden" };

await withEditor({ files, settings, scale: 1.5 }, async (page, project) => {
  await page.setViewportSize({ width: 1000, height: 720 });
  await openFile(page, "fit_line.py");
  await runCommand(page, "View: Close Primary Side Bar");
  await runCommand(page, "Problems: Focus on Problems View");
  await page.getByText("reaches nothing").waitFor();
  await quickFix(page, "(verified on ");
  await page.screenshot({ path: path.join(REPOSITORY, "docs/vscode-quick-fix.png") });
  await acceptQuickFix(page);
  await saveAndExpect(page, path.join(project, "fit_line.py"), ".pow(2).mean()\n");
});
