-- Opens a file, takes the first code action at its first diagnostic, and saves.
-- Prints the underlined text and the action's title.

local function await(what, condition)
  assert(vim.wait(90000, condition, 20), "timed out waiting for " .. what)
end

vim.cmd.edit(arg[1])
await("a diagnostic", function()
  return #vim.diagnostic.get(0) > 0
end)
local found = vim.diagnostic.get(0)[1]
io.write(vim.api.nvim_buf_get_text(0, found.lnum, found.col, found.end_lnum, found.end_col, {})[1], "\n")

vim.ui.select = function(items, options, choose)
  io.write(options.format_item(items[1]), "\n")
  choose(items[1])
end
vim.api.nvim_win_set_cursor(0, { found.lnum + 1, found.col })
vim.api.nvim_feedkeys("gra", "x", false)
await("the diagnostic to go", function()
  return #vim.diagnostic.get(0) == 0
end)
vim.cmd.wall()
