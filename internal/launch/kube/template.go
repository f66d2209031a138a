package kube

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"

	goyaml "go.yaml.in/yaml/v2"
	yaml3 "go.yaml.in/yaml/v3"
	"sigs.k8s.io/yaml"
)

// maxTemplate is more than Kubernetes stores in one object.
const maxTemplate = 2 << 20

// object is a YAML mapping.
type object = map[string]any

// Template is what a user's file gives to a job.
type Template struct {
	pod      object   // a pod template
	metadata object   // of the workload around it
	settings object   // the spec of the Job around it
	others   []object // the file's other objects

	successPolicy any      // of that Job; only an elastic job can use it
	LeftOut       []string // what the job cannot take over
}

// ReadTemplate reads YAML or JSON that holds one pod template: bare, as a pod's spec, or in a Pod or any workload.
func ReadTemplate(path string) (*Template, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the template: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxTemplate+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the template: %w", err)
	}
	template, err := parseTemplate(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return template, nil
}

func parseTemplate(data []byte) (*Template, error) {
	if len(data) > maxTemplate {
		return nil, fmt.Errorf("it is larger than the %d MiB that Kubernetes would take", maxTemplate>>20)
	}
	if regexp.MustCompile(`^\x{feff}?\s*/[/*]`).Match(data) {
		return nil, errors.New("it begins with a comment that neither JSON nor YAML has; remove that, or begin it with #")
	}
	if line := falseSpace(data); line > 0 {
		return nil, fmt.Errorf("line %d has a no-break space where YAML needs a plain one, as text from a web page often does; retype it", line)
	}
	documents, err := decode(requote(data))
	if err != nil {
		return nil, err
	}
	return findTemplate(documents)
}

var (
	noBreakSpace = regexp.MustCompile(`^[ -]*([\w./-]+:)?\x{a0}`)
	blockText    = regexp.MustCompile(`[:-] +[|>][-+\d]*\s*(#.*)?$`)
)

// falseSpace returns the number of the first line that has a no-break space in its indentation or after its key, or 0.
// YAML would make that a part of the key. In a block of text it may well be meant.
func falseSpace(data []byte) int {
	block := -1 // the indentation of the line that has opened such a block
	for i, line := range bytes.Split(data, []byte("\n")) {
		indent := len(line) - len(bytes.TrimLeft(line, " "))
		switch {
		case block >= 0 && (indent > block || len(bytes.TrimSpace(line)) == 0):
		case noBreakSpace.Match(line):
			return i + 1
		case blockText.Match(line):
			block = indent
		default:
			block = -1
		}
	}
	return 0
}

// requote makes JSON into YAML, which lacks two of its escapes: surrogate pairs and the one for a slash.
func requote(data []byte) []byte {
	if !json.Valid(bytes.TrimPrefix(data, []byte("\ufeff"))) {
		return data
	}
	return regexp.MustCompile(`"(?:[^"\\]|\\.)*"`).ReplaceAllFunc(data, func(quoted []byte) []byte {
		var text string
		_ = json.Unmarshal(quoted, &text) // it is valid
		return strconv.AppendQuote(nil, text)
	})
}

// decode returns the objects of a file as kubectl reads them, with those of a List one by one.
func decode(data []byte) (documents []object, err error) {
	// Version 2 of the library, which is Kubernetes', either passes over a repeated key or also refuses one that overrides a merge.
	for decoder := yaml3.NewDecoder(bytes.NewReader(data)); err == nil; {
		err = decoder.Decode(new(any))
		if repeated, ok := errors.AsType[*yaml3.TypeError](err); ok {
			return nil, errors.New(repeated.Errors[0])
		}
	}
	for decoder := goyaml.NewDecoder(bytes.NewReader(data)); ; {
		var document any
		if err := decoder.Decode(&document); err == io.EOF {
			return documents, nil
		} else if err != nil {
			return nil, fmt.Errorf("%w; YAML is indented with spaces, never tabs, and has no code fence around it", err)
		} else if document == nil {
			continue
		}
		text, err := goyaml.Marshal(document)
		if err == nil {
			document = nil
			err = yaml.Unmarshal(text, &document, func(d *json.Decoder) *json.Decoder { d.UseNumber(); return d })
		}
		top, ok := document.(object)
		if err != nil || !ok {
			return nil, cmp.Or(err, errors.New("it is not a mapping; a pod template has metadata and spec"))
		}
		var e editor
		if top["kind"] != "List" {
			documents = append(documents, top)
		} else if documents = append(documents, e.objects(top, "items")...); e.err != nil {
			return nil, e.err
		}
	}
}
