static inline int allocate_workspace(struct ${name}_workspace *workspace) {
  workspace->memory = (char *)aligned_alloc(256, (size_t)(workspace->zeroed + workspace->scratch));
  if (!workspace->memory) return LOOMTUNE_NO_MEMORY;
  memset(workspace->memory, 0, (size_t)workspace->zeroed);
  return LOOMTUNE_OK;
}

static void free_workspace(struct ${name}_workspace *workspace) { free(workspace->memory); }

// On the CPU it is part of the workspace.
static void free_fault_word(int32_t *word) { (void)word; }

static inline int take_fault(void *word) {
  int32_t has_faulted = *(int32_t *)word;
  *(int32_t *)word = 0;
  return has_faulted ? LOOMTUNE_INDEX_OUT_OF_RANGE : LOOMTUNE_OK;
}
