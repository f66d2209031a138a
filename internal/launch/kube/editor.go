package kube

import "fmt"

// editor changes a template whose shape is the user's. After a part of the wrong shape it goes on with a stand-in,
// and keeps the first error.
type editor struct{ err error }

func (e *editor) fail(format string, args ...any) {
	if e.err == nil {
		e.err = fmt.Errorf("cannot use the template: "+format, args...)
	}
}

// object returns the mapping under a key, which it makes if there is none.
func (e *editor) object(parent object, key string) object {
	child, ok := parent[key].(object)
	if !ok {
		if parent[key] != nil {
			e.fail("%s must be a mapping", key)
		}
		child = object{}
		parent[key] = child
	}
	return child
}

// objects returns the mappings in the list under a key.
func (e *editor) objects(parent object, key string) (children []object) {
	items, ok := parent[key].([]any)
	for _, item := range items {
		if child, isObject := item.(object); isObject {
			children = append(children, child)
		}
	}
	if !ok && parent[key] != nil || len(children) < len(items) {
		e.fail("%s must be a list of mappings", key)
	}
	return children
}

// fill adds the defaults that o lacks, and removes those that it has as null.
func fill(o, defaults object) {
	for key, value := range defaults {
		if own, ok := o[key]; !ok {
			o[key] = value
		} else if own == nil {
			delete(o, key)
		}
	}
}

func (e *editor) require(o object, key, value string) {
	if own := o[key]; own != nil && own != value {
		e.fail("its %s is %v, but the job needs %s; remove that", key, own, value)
	}
	o[key] = value
}

// has returns a test for mappings with the given string under a key.
func has(key string, value any) func(object) bool {
	return func(o object) bool {
		text, ok := o[key].(string)
		return ok && text == value
	}
}

// clone copies a part of a template.
func clone(part any) any {
	switch part := part.(type) {
	case object:
		copied := object{}
		for name, value := range part {
			copied[name] = clone(value)
		}
		return copied
	case []any:
		copied := make([]any, len(part))
		for i, value := range part {
			copied[i] = clone(value)
		}
		return copied
	}
	return part
}
