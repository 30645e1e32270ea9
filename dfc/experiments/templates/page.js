// Without this script every pane shows, one below the other.
document.body.classList.add("scripted");
for (const section of document.querySelectorAll("section:has(.switch)")) {
  const groups = [...section.querySelectorAll(".switch div")];
  const panes = [...section.querySelectorAll(".pane")].map((node) => ({ node, choice: JSON.parse(node.dataset.choice) }));
  let current = panes[0];
  const show = () => {
    for (const pane of panes) pane.node.hidden = pane !== current;
    groups.forEach((group, level) => {
      for (const button of group.children) button.setAttribute("aria-pressed", button.value === current.choice[level]);
    });
  };
  groups.forEach((group, level) => {
    for (const button of group.children) {
      // Not every combination was run, so go to the nearest one that was.
      button.onclick = () => {
        const kept = (pane) => pane.choice.filter((text, at) => text === current.choice[at]).length;
        current = panes.filter((pane) => pane.choice[level] === button.value).sort((a, b) => kept(b) - kept(a))[0];
        show();
      };
    }
  });
  show();
}
