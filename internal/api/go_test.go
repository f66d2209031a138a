//go:build linux

package api

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// publicPackages lists the packages of a module that others can import.
func publicPackages(t *testing.T, module string) []string {
	all := output(t, module, "go", "list", "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./...")
	return slices.DeleteFunc(lines(all), func(path string) bool { return strings.Contains(path+"/", "/internal/") })
}

func goAPI(t *testing.T, module string) (api list) {
	public := publicPackages(t, module)
	for _, line := range lines(output(t, module, append([]string{"go", "list", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...)) {
		path, export, _ := strings.Cut(line, " ")
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(export) }).Import(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if token.IsExported(name) {
				api.addObject(pkg.Scope().Lookup(name))
			}
		}
	}
	return api
}

func (l *list) addObject(object types.Object) {
	name := object.Pkg().Name() + "." + object.Name()
	switch object := object.(type) {
	case *types.Const:
		l.addf("go %s const %s = %s", name, spell(object.Type()), object.Val().ExactString())
	case *types.TypeName:
		l.addType(name, object)
	default:
		l.addf("go %s %s", name, spell(object.Type()))
	}
}

func (l *list) addType(name string, object *types.TypeName) {
	t := types.Unalias(object.Type())
	fields, isStruct := t.Underlying().(*types.Struct)
	switch {
	case object.IsAlias():
		l.addf("go %s = %s", name, spell(t))
	case isStruct:
		l.addf("go %s struct", name)
		for field := range fields.Fields() {
			if field.Exported() {
				l.addf("go %s.%s %s", name, field.Name(), spell(field.Type()))
			}
		}
	default: // an interface is one line, since a new method breaks its implementations
		l.addf("go %s %s", name, spell(t.Underlying()))
	}
	pointer, ofValue := types.NewPointer(t), types.NewMethodSet(t)
	byPointer := false
	for method := range types.NewMethodSet(pointer).Methods() {
		if m := method.Obj(); m.Exported() {
			receiver := ""
			if ofValue.Lookup(m.Pkg(), m.Name()) == nil {
				receiver, byPointer = " on a pointer", true
			}
			l.addf("go %s.%s %s%s", name, m.Name(), spell(m.Type()), receiver)
		}
	}
	if isStruct && !byPointer && types.Comparable(t) {
		l.addf("go %s comparable", name)
	}
}

// spell writes a type without the names of parameters, which may change.
func spell(t types.Type) string {
	text := types.TypeString(t, (*types.Package).Name)
	if f, ok := t.(*types.Signature); ok {
		for _, tuple := range []*types.Tuple{f.Params(), f.Results()} {
			for v := range tuple.Variables() {
				if v.Name() != "" {
					text = regexp.MustCompile(`(\(|, )`+v.Name()+` `).ReplaceAllString(text, "$1")
				}
			}
		}
	}
	return text
}

func TestGoDocNamesNothingInternal(t *testing.T) {
	root := testenv.Path(t, ".")
	for _, pkg := range publicPackages(t, root) {
		doc := output(t, root, "go", "doc", "-all", pkg)
		declarations := regexp.MustCompile(`(?m)^    .*|//.*`).ReplaceAllString(doc, "")
		for _, imported := range lines(output(t, root, "go", "list", "-f", `{{join .Imports "\n"}}`, pkg)) {
			use := regexp.MustCompile(`(?m)^(\t|[a-z]+ ).*\b` + path.Base(imported) + `\.[A-Z].*`).FindString(declarations)
			if use != "" && strings.Contains(imported, "/internal/") {
				t.Errorf("go doc %s shows %s: %s", pkg, imported, use)
			}
		}
	}
}

func TestBreaksInGoAreCaught(t *testing.T) {
	judge(t, "p.go", `package p
const Sum, Max Op = 1, 2
type Op uint8
type Element interface{ int8 | int32 }
type Message struct{ Tag int; size int }
type Comm struct{}
func (*Comm) Send(to, tag int) (err error) { return }
func Of[T Element](s []T) {}
`, func(folder string) []string {
		write(t, folder+"/go.mod", "module p\ngo 1.26\n")
		return goAPI(t, folder)
	}, []change{
		{"1, 2", "2, 1", breaks},
		{"int8 | ", "", breaks},
		{"Tag int", "Tag uint", breaks},
		{"size int", "size []int", breaks},
		{"Send", "send", breaks},
		{"to, tag", "to", breaks},
		{"T Element", "T int8", breaks},
		{"size int", "Size int", adds},
		{"size int", "length uint", harmless},
		{"(to, tag int) (err", "(peer, label int) (e", harmless},
	})
}
