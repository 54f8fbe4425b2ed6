// Our fields, in place of those in Locust's form. Locust's would close on a refusal, and offer what an edit cannot change.
const { fields, run_id: runId, changes, load_model: loadModel } = window.templateArgs.tidegauge;
const EDITABLE = { users: ["user_count", "spawn_rate"], rate: ["rate"] };
// Filling in one of a pair empties the other, so that nothing is shown and then ignored.
const RIVALS = { user_count: "rate", rate: "user_count", host: "simulator", simulator: "host" };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function control({ name, value, choices }) {
  const properties = { name: name.replace(/_(.)/g, (_, letter) => letter.toUpperCase()), id: `tidegauge-${name}` };
  const options = (choices ?? []).map((choice) => new Option(choice, choice));
  return Object.assign(element(choices ? "select" : "input", properties, ...options), { value });
}

function row(field, input) {
  const help = element("small", { id: `${input.id}-help` }, field.help);
  input.setAttribute("aria-describedby", help.id);
  return element("div", {}, element("label", { htmlFor: input.id }, field.label), input, help);
}

function keepConsistent(inputs, changed) {
  const isSet = (input) => input && !["", "none"].includes(input.value.trim());
  const rival = inputs[RIVALS[changed]];
  if (rival && isSet(inputs[changed])) rival.value = rival.tagName === "SELECT" ? "none" : "";
  if (inputs.replicas) inputs.replicas.disabled = Boolean(isSet(inputs.simulator));
  if (inputs.spawn_rate) inputs.spawn_rate.disabled = Boolean(isSet(inputs.rate));
}

async function refusalOf(values) {
  const answer = await fetch("swarm", { method: "POST", body: new URLSearchParams(values) }).catch(() => null);
  if (!answer?.ok) return "The tidegauge command is not answering. See its terminal.";
  const { success, message } = await answer.json();
  return success ? "" : message;
}

function fill(form, isEdit) {
  const shown = fields.filter(({ name }) => !isEdit || EDITABLE[loadModel]?.includes(name));
  const inputs = Object.fromEntries(shown.map((field) => [field.name, control(field)]));
  const refusal = element("p", { className: "refusal", role: "alert" });
  const button = element("button", { type: "submit", disabled: !shown.length }, isEdit ? "Update" : "Start");
  const note = shown.length ? "To change anything else, stop the run and start another." : "This run keeps to its trace's own times.";
  form.replaceChildren(...shown.map((field) => row(field, inputs[field.name])), ...(isEdit ? [element("p", {}, note)] : []), refusal, button);
  form.classList.add("tidegauge");
  keepConsistent(inputs);
  for (const [name, input] of Object.entries(inputs)) {
    input.addEventListener("input", () => keepConsistent(inputs, name));
  }
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    event.stopPropagation(); // or Locust would send it too
    const values = Object.entries(inputs).map(([name, input]) => [name, input.value]);
    [button.disabled, refusal.textContent] = [true, ""];
    refusal.textContent = await refusalOf([...values, ["intent", isEdit ? "edit" : "start"], ["run_id", runId], ["changes", changes]]);
    if (!refusal.textContent) return location.reload(); // Locust reads the host and the state only as it loads
    button.disabled = false;
    refusal.scrollIntoView({ block: "nearest" });
  });
}

export function replaceForms() {
  for (const form of document.querySelectorAll("form:not(.tidegauge)")) {
    fill(form, form.parentElement.querySelector("h2").textContent.startsWith("Edit"));
  }
}
