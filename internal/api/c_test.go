//go:build linux

package api

import (
	"debug/dwarf"
	"debug/elf"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// cAPI builds a library, and reads from it what programs compile in: the exported functions, the numbers of
// enumerators, and the layout of structures.
func cAPI(t *testing.T, sources ...string) (api list) {
	library := filepath.Join(t.TempDir(), "library.so")
	output(t, "", append([]string{testenv.Program(t, "cc"), "-std=c11", "-pthread", "-g", "-fno-eliminate-unused-debug-types", "-fPIC", "-shared", "-o", library}, sources...)...)
	file := must(elf.Open(library))
	defer file.Close()
	exported := map[string]bool{}
	for _, s := range must(file.DynamicSymbols()) {
		exported[s.Name] = s.Section != elf.SHN_UNDEF && !strings.HasPrefix(s.Name, "tutti_private_") // those are for libcudart, libnccl and the PyTorch backend
	}

	info := must(file.DWARF())
	for r := info.Reader(); ; {
		entry := must(r.Next())
		if entry == nil {
			slices.Sort(api)
			return slices.Compact(api) // each source repeats its headers
		}
		switch name, _ := entry.Val(dwarf.AttrName).(string); {
		case entry.Tag == dwarf.TagSubprogram && exported[name] && entry.Val(dwarf.AttrDeclaration) == nil:
			api.addf("c %s(%s) %s", name, strings.Join(parameters(info, entry, r), ", "), typeOf(info, entry))
		case entry.Tag == dwarf.TagEnumerator && strings.HasPrefix(name, "TUTTI_"):
			api.addf("c %s = %v", name, entry.Val(dwarf.AttrConstValue))
		case entry.Tag == dwarf.TagTypedef && strings.HasPrefix(name, "tutti_"):
			api.addTypedef(name, typeOf(info, entry))
		}
	}
}

func (l *list) addTypedef(name string, t dwarf.Type) {
	switch t := t.(type) {
	case *dwarf.StructType:
		l.addf("c %s struct of %d bytes", name, t.Size())
		for _, field := range t.Field {
			l.addf("c %s.%s %s at %d", name, field.Name, field.Type, field.ByteOffset)
		}
	case *dwarf.EnumType:
		l.addf("c %s enum", name)
	default:
		l.addf("c %s %s", name, t)
	}
}

// parameters reads those of the function that r has just returned.
func parameters(info *dwarf.Data, function *dwarf.Entry, r *dwarf.Reader) (types []string) {
	for function.Children {
		child := must(r.Next())
		if child.Tag == 0 {
			break
		} else if child.Tag == dwarf.TagFormalParameter {
			types = append(types, typeOf(info, child).String())
		}
		r.SkipChildren()
	}
	return types
}

func typeOf(info *dwarf.Data, entry *dwarf.Entry) dwarf.Type {
	if offset, ok := entry.Val(dwarf.AttrType).(dwarf.Offset); ok {
		return must(info.Type(offset))
	}
	return new(dwarf.VoidType)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestBreaksInCAreCaught(t *testing.T) {
	judge(t, "p.c", `typedef enum { TUTTI_SUM, TUTTI_MAX } tutti_op;
typedef struct { int rank, size; } tutti_info;
void tutti_describe(int comm, tutti_info *info) {}
`, func(folder string) []string { return cAPI(t, folder+"/p.c") }, []change{
		{"TUTTI_SUM,", "TUTTI_SUM, TUTTI_MIN,", breaks},
		{"rank, size", "size, rank", breaks},
		{"rank, size", "rank, size, more", breaks},
		{"int comm", "long comm", breaks},
		{"void", "static void", breaks},
		{"TUTTI_MAX", "TUTTI_MAX, TUTTI_MIN", adds},
		{"int comm", "int handle", harmless},
	})
}
