vim.lsp.config("autograd_fix", {
  cmd = { "autograd-fix", "server" },
  filetypes = { "python" },
  root_markers = { "pyproject.toml", ".git" },
})
vim.lsp.enable("autograd_fix")
