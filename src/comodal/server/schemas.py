"""The bodies of the API's requests and responses, and their limits."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StrictInt, StringConstraints, model_validator

MAX_K = 1000
MAX_VECTOR_QUERIES = 256
MAX_TEXT_QUERIES = 32
MAX_TEXT_LENGTH = 10_000

type QueryText = Annotated[str, StringConstraints(max_length=MAX_TEXT_LENGTH)]
# With a constraint, pydantic also refuses unpaired surrogates.
type ItemId = Annotated[str, StringConstraints(max_length=MAX_TEXT_LENGTH)] | StrictInt
type Vector = Annotated[list[FiniteFloat], Field(fail_fast=True)]
type Modality = Literal["text", "image", "audio"]


class SearchBody(BaseModel):
    """Give one of `text`, `vectors` and `item`."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"text": "a dog on grass"}]})

    text: (
        QueryText | Annotated[list[QueryText], Field(max_length=MAX_TEXT_QUERIES, fail_fast=True)] | None
    ) = Field(None, description="One typed query, or several.")
    vectors: Annotated[list[Vector], Field(max_length=MAX_VECTOR_QUERIES, fail_fast=True)] | Vector | None = (
        Field(None, description="Several vectors of `view`, or one, as its encoder gives them.")
    )
    item: ItemId | None = Field(None, description="The id of an item in the gallery of `view`.")
    row: StrictInt | None = Field(
        None, description="Which row of `item` to use, if it has it; else its first."
    )
    view: str | None = Field(None, description="The view that the query belongs to.")
    gallery: str | None = Field(None, description="The gallery to search. By default it is the first.")
    k: StrictInt = Field(10, ge=1, le=MAX_K, description="The number of results for each query.")
    among: Annotated[list[ItemId], Field(fail_fast=True)] | None = Field(
        None, description="Return only the items with these ids."
    )

    @model_validator(mode="after")
    def check_query(self) -> Self:
        if sum(query is not None for query in (self.text, self.vectors, self.item)) != 1:
            raise ValueError("give one of text, vectors and item")
        if self.vectors is not None and self.view is None:
            raise ValueError("give the view that the vectors belong to")
        if self.vectors is not None and len({len(row) for row in self.vectors if isinstance(row, list)}) > 1:
            raise ValueError("the vectors have different lengths")
        return self


class SearchResult(BaseModel):
    """A row of the table of `search`. It has `row` and `text` if the server has the gallery's texts."""

    query: str
    rank: int
    item: str
    score: float
    row: int | None = None
    text: str | None = None


class GalleryItem(BaseModel):
    item: str
    row: int | None = None
    text: str | None = None


class GalleryStatus(BaseModel):
    name: str
    rows: int
    has_images: bool
    has_texts: bool
    error: str | None = Field(description="Why a newer file is not being served.")


class Health(BaseModel):
    status: Literal["ok"]
    name: str
    fingerprint: str = Field(description="The hash of everything that determines the space's scores.")
    encoders: dict[Modality, list[str]] = Field(description="The views that take each kind of query.")
    galleries: list[GalleryStatus]


class ErrorBody(BaseModel):
    detail: str
