package main

import (
	"embed"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/explain"
)

//go:embed completion
var completionScripts embed.FS

type completionCommand struct {
	Shell string `arg:"" enum:"bash,zsh,fish" help:"One of bash, zsh and fish."`
}

func (completionCommand) Help() string {
	return "Add a line to the shell's start-up file:\n\n" +
		"  source <(tutti completion bash)   # ~/.bashrc\n" +
		"  source <(tutti completion zsh)    # ~/.zshrc, after compinit\n" +
		"  tutti completion fish | source    # ~/.config/fish/config.fish"
}

func (c *completionCommand) Run() error {
	script, err := completionScripts.ReadFile("completion/tutti." + c.Shell)
	if err == nil {
		_, err = os.Stdout.Write(script)
	}
	return err
}

// completeCommand answers those scripts, which know nothing of the commands. Its first line says what the last of
// the words may become: "files", "programs", or "words", which then follow, each with a tab and its help if it has any.
type completeCommand struct {
	Words program `arg:"" passthrough:"all"`
}

func (c *completeCommand) Run(ctx *kong.Context) error {
	words := slices.Clone(c.Words)
	if len(words) > 1 && words[0] == "--" {
		words = words[1:]
	}
	_, err := fmt.Println(strings.Join(complete(ctx.Model.Node, words[:len(words)-1], words[len(words)-1]), "\n"))
	return err
}

// complete returns the lines of the answer for a word, given those before it.
func complete(command *kong.Node, before []string, word string) []string {
	var (
		awaited   *kong.Value // the flag that takes the next word
		arguments int
		flagsOver bool
	)
	for _, w := range before {
		switch child := slices.IndexFunc(command.Children, func(n *kong.Node) bool { return n.Name == w }); {
		case awaited != nil:
			awaited = nil
		case w == "--":
			flagsOver = true
		case strings.HasPrefix(w, "-") && !flagsOver:
			awaited = flagWithValue(command, w)
		case child >= 0:
			command = command.Children[child]
		case arguments < len(command.Positional) && command.Positional[arguments].Passthrough:
			return []string{"files"} // the rest is another program's
		default:
			arguments++
		}
	}

	var candidates []string
	switch {
	case awaited != nil:
		candidates = choices(command, awaited)
	case strings.HasPrefix(word, "-") && !flagsOver:
		if strings.Contains(word, "=") {
			break
		}
		for _, flag := range slices.Concat(command.AllFlags(true)...) {
			candidates = append(candidates, "--"+flag.Name+"\t"+flag.Help)
		}
	case arguments < len(command.Positional):
		if command.Positional[arguments].Passthrough {
			return []string{"programs"}
		}
		candidates = choices(command, command.Positional[arguments])
	default:
		for _, child := range command.Children {
			if !child.Hidden {
				candidates = append(candidates, child.Name+"\t"+child.Help)
			}
		}
	}
	if len(candidates) == 0 {
		return []string{"files"}
	}
	return append([]string{"words"}, slices.DeleteFunc(candidates, func(c string) bool { return !strings.HasPrefix(c, word) })...)
}

// flagWithValue returns the flag that word names, if its value is the next word.
func flagWithValue(command *kong.Node, word string) *kong.Value {
	for _, flag := range command.Flags {
		if (word == "--"+flag.Name || word == "-"+string(flag.Short)) && !flag.IsBool() {
			return flag.Value
		}
	}
	return nil
}

// choices returns the values of a flag or an argument, if they are few.
func choices(command *kong.Node, value *kong.Value) (names []string) {
	switch command.Name + " " + value.Name {
	case "bench operation":
		return bench.Names()
	case "bench type", "plan type":
		return bench.Types()
	case "bench op", "plan op":
		return bench.Ops()
	case "bench memory":
		return bench.Memories()
	case "plan transport":
		return []string{"tcp", "rdma"}
	case "plan operation":
		for operation := plan.Barrier; operation <= plan.Scatter; operation++ {
			names = append(names, explain.OperationName(operation))
		}
	case "plan algorithm":
		for _, algorithm := range plan.Algorithms() {
			names = append(names, string(algorithm))
		}
	default:
		if value.Enum != "" {
			return value.EnumSlice()
		}
	}
	return names
}
