// Ties each named control to its entry in the record's `fields`.

import { record } from "./record.js";
import { saveSoon } from "./storage.js";

const propertyOf = (control) => (control.type === "checkbox" ? "checked" : "value");

/** The control shows what the record has, or else gives the record its own first value. Returns the control. */
export function bind(control) {
  const property = propertyOf(control);
  if (control.name in record.fields) control[property] = record.fields[control.name];
  record.fields[control.name] = control[property];
  control.oninput = () => setField(control, control[property]);
  return control;
}

export function setField(control, value) {
  // Writing a number box's own value back would wipe a half-typed "-" or "1e".
  if (control[propertyOf(control)] !== value) control[propertyOf(control)] = value;
  record.fields[control.name] = value;
  saveSoon();
}
