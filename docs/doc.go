// Package docs tests the manual, and redraws its pictures.
package docs

//go:generate go run ../internal/bench/pictures
